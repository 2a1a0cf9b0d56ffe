"""One function for each operator that TVM gets wrong, or imports in a form that fuses badly."""
