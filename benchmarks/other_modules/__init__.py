"""Other libraries' modules, fitted with `GeneralizationMonitor()` alone."""
