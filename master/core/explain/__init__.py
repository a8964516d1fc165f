"""Why demand waits: the reasons that frameworks are sent, and the answers of `evenhand why`."""
