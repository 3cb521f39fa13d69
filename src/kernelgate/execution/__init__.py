"""Carries requests to worker processes on leased devices, and brings their replies back."""
