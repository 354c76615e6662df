"""`--precision`: half precision, and weights in 4 or 8 bits. These passes are lossy."""
