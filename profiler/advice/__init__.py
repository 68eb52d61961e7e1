"""Advise what to change: diagnose where the time goes, then try each remedy on the emulator."""
