"""The forms of attention for which people leave the fused libraries, each against stock Inductor."""
