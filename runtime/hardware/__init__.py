"""Hardware is data: the TOML files here, read into a `Device`."""
