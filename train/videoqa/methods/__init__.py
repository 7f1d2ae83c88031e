"""MCR and IGV, which train any backbone to rely on the right evidence."""
