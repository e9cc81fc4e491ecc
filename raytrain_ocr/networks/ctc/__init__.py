"""The networks that are trained with CTC: their base class, and their losses."""
