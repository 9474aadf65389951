"""Where bytes go when they leave the device."""
