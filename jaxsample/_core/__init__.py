"""What both jobs share: argument checks, pytrees, random streams and XLA workarounds."""
