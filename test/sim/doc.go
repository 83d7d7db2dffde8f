// Package sim runs the whole agent on a fake runtime and a fake API server, under a fake
// clock, while any call may fail, hang or lose its answer. Two properties must hold:
//
//   - nothing runs twice, and nothing healthy is stopped;
//   - soon after the last fault, the runtime, the disk and the API agree with the specs.
//
// A seed chooses the pods and the faults. Goroutines race all the same, so a failure may
// take a few runs of its seed to show again:
//
//	go test ./test/sim -run 'Simulation/17$' -count 20
//	go test ./test/sim -v -first 1000 -seeds 5000
package sim
