"""The quality judge: is a candidate further from a 16-bit reference than stock is?"""
