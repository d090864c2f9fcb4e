"""Prio3 and its building blocks, from VDAF draft 08. Imported only in DAP mode."""
