"""Released Liger-Kernel versions with known bugs, and the versions that fixed them."""
