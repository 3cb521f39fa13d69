"""`kernelgate watch`: runs again what each saved change affects."""
