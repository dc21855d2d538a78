"""What is worth keeping: the scores by which eviction ranks resume points.

base, select      the interface with the LRU baseline, and the choice by name
default           evicts by age until a tier has proved too small, and then by value
value             a point's score: the computation that it should save, for its bytes
session_model     what is known of each session
return_model      when a session will return, from the curves that `hazard` fits
rewinds           where on its history it will resume
costs             the measured times of computing and loading
oracle            the score by value with the real future, for the simulator
"""
