"""The offload engine. It works on any ``nn.Module``, and is private: see ``cpu_offload``."""
