"""Implements `kernelgate watch`, which runs again whatever each saved change affects."""
