"""Devices, hosts, memory and the process itself."""
