"""What is probably true of each row: marginals and best worlds, with the evidence applied first.

calls, queries            what `MLN` hands on: calls on data, and questions in the rule language
question                  rows of evidence as log-potentials and facts
grounds, ground_model     the groundings that the facts leave open, as arrays
planner, solving          which engine solves which atoms of which rows, and the joined answer
engine                    what engines are asked, and what they answer
exact                     independent atoms, and variable elimination
trellis, trellis_builder  one weighted decision diagram, for many rows or many hard rules
sampler, blocks           the approximate engine, and the atoms that it changes together
conditionals              the energy of each value of an atom, given all the others
surprise                  each cell given the rest of its row
labels, learning          the likelihood of labels, and its maximum
result, accuracy          what users get back
"""
