"""Compiled forms of the Gaussian regression for NUTS. They read the QR factor, not the rows."""
