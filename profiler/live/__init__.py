"""Live figures across processes: each publishes a snapshot, and any reader turns those into a reading."""
