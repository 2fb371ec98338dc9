"""Checking results against float64, and timing them beside other libraries and the roofline."""
