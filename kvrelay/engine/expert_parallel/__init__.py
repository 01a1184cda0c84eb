"""Expert parallelism (EP) with data-parallel attention: each rank has some whole experts, and tokens travel to them."""
