"""The polar decomposition from the SVD: if a tall M is W·S·Vᴴ, then U = W·Vᴴ and √P = V·√S·Vᴴ.

Both methods give U and √P. P is the Gram matrix of √P, so is Hermitian and semidefinite by construction.
√S·Vᴴ would be cheaper, but is not unique, so a resumed run could mix two of them.

Rounding can change U a lot, but P by no more than √2 times the backward error (Araki and Yamagami, 1981).
So the U of any run fits the P of any other.
"""
