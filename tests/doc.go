// Package tests holds the tests of the whole system: ranks in real processes,
// under signals, in network namespaces and short of resources. They use package
// core as a program would, and know nothing of its insides.
//
// The test binary is also the ranks' program (rank_test.go). A job (job_test.go)
// starts them, and checks on every report what must hold whatever the test does.
package tests
