"""A fast twin of OpenSim's gait9dof18musc model, compiled with numba. In reading order:

model.py      the model's numbers, from model.json, and the record that holds a runner's state
skeleton.py   seven rigid segments in a plane: their motion, inertia and weight
muscles.py    eighteen Hill-type muscles: their paths and their forces
contact.py    the ground, the obstacles and the joints' limits
stepping.py   the integrator
env.py        `LearningToRunFast-v0`

make_tables.py writes model.json, and compiling.py sets up numba and its cache.
"""
