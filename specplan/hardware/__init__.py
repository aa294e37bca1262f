"""The device profile, the catalogue of shipped profiles, and NVML."""
