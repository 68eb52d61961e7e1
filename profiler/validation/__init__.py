"""Compare emulated times with times measured on real hardware."""
