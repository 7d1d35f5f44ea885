from anysize.ops.transformer import DeformableSampler, make_deformable_sampler, make_reference_points

Reader = DeformableSampler  # MOVED
reader = make_deformable_sampler  # MOVED
cell_centres = make_reference_points  # MOVED
