"""ADDRESS-BUILD-1: at what depth do two phrasings of a fact become interchangeable?"""
