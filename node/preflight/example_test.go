package preflight_test

import (
	"fmt"

	"github.com/nodekit/nodekit/node/preflight"
)

func ExampleReport() {
	report := preflight.Report{
		{Outcome: preflight.NoEffect, Problem: "--containerd"},
		{Outcome: preflight.BehavesDifferently, Problem: "runOnce", Consequence: "The agent keeps running."},
		{Outcome: preflight.NoEffect, Problem: "--boot-id-file"},
		{Outcome: preflight.WillNotStart, Problem: "swap is on"},
	}
	fmt.Print(report)
	fmt.Println(report[:1].Passed(), report[:2].Passed(), report[2:].Passed())
	// Output:
	// Will not start:
	//   - swap is on
	// Will behave differently:
	//   - runOnce
	//     The agent keeps running.
	// Has no effect:
	//   - --containerd
	//   - --boot-id-file
	// true false false
}
