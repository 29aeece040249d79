"""FBGEMM's operators, written in ATen."""
