"""Defines the version.

Clients choose their calls by the interface version, so our own release is a local suffix.
"""

INTERFACE_VERSION = "2.13.0"
RELEASE = "0.3.0"
__version__ = f"{INTERFACE_VERSION}+offload.{RELEASE}"
