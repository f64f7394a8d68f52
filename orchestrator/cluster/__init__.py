"""Connecting to Ray, planning resources and keeping slots alive."""
