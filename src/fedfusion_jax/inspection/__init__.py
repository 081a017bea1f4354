"""`fedfusion inspect`: what each site holds, which are alike, and what federating gives it."""
