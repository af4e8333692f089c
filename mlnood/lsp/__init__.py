"""The language server for `.rules` files. It checks text with `logic/`, and never imports torch.

document     a text, and the way from its offsets to an editor's lines and columns
blocks       parsing that, after an edit, does only the lines near it again
project      the open documents, and the analysis of each
diagnostics  mistakes and findings with their ranges, and the fixes that they suggest
symbols      where each name is declared and used
completion   what may be typed at a place
hover        what a name or rule is, with the rule in plain `words` and its `figures`
rename       the edits that give a name another spelling in every file
server       all of these over the protocol, on pygls
"""
