"""Converts between kernelgate's runs and other tools' result formats."""
