// Package sim runs the whole agent on a fake runtime, a fake API server and a model of a CSI
// driver, under a fake clock, while any call may fail, hang or lose its answer. These
// properties must hold:
//
//   - nothing runs twice, and nothing healthy is stopped;
//   - the driver gets no call in an order that CSI forbids;
//   - a volume that is staged or published stays attached and in volumesInUse, unless a
//     restore of etcd has taken that back;
//   - no container starts without its volumes, or loses one while it runs;
//   - no secret or token reaches the log or the API server, though the driver quotes them;
//   - soon after the last fault, the runtime, the volumes, the disk and the API agree with the specs.
//
// The driver can't mount, so a marker file in a directory stands for a mounted volume. Raw
// block volumes, and all that reads the kernel's mounts, are left to the end-to-end tests.
//
// A third of the seeds have offline recovery, and their agents often start with the link down.
// Reboots are in scripted tests on the same fakes.
//
// A seed chooses the pods, what the driver can do, and the faults. Goroutines race all the
// same, so a failure may take a few runs of its seed to show again:
//
//	go test ./test/sim -run 'Simulation/17$' -count 20
//	go test ./test/sim -v -first 1000 -seeds 5000
package sim
