"""Small tools that every part uses: faults, isolation, precision, limits and private names."""
