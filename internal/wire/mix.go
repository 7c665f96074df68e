package wire

// Mix folds a value into a hash, the same way in every process. The ids of
// split parts and of sets of ranks are made with it, so it is part of the protocol.
func Mix(hash, value uint64) uint64 {
	hash = (hash ^ value) + 0x9e3779b97f4a7c15
	hash = (hash ^ hash>>32) * 0xd6e8feb86659fd93
	hash = (hash ^ hash>>32) * 0xd6e8feb86659fd93
	return hash ^ hash>>32
}
