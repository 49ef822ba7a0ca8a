"""Max and average pooling over time, images and volumes.

A layer (`maximum`, `average`, `unpooling`, all on `base`) places its windows on an input, which gives a `layout`. Then
it runs one of `kernels`, whose loop over the windows is in `strips`, or if the window is the whole plane one of
`global_kernels`. `indices` moves values to and from the positions of maxima.

As in BigDL, arguments run (width, height) and (depth, width, height), but arrays run (depth, height, width).
"""
