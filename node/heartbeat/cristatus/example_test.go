package cristatus_test

import (
	"context"
	"fmt"
	"log"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/node/heartbeat/cristatus"
)

// A heartbeat asks this, and keeps the node NotReady until the network is.
func Example() {
	fake := critest.Start(critest.Options{})
	defer fake.Close()
	fake.SetCondition(&runtimeapi.RuntimeCondition{Type: runtimeapi.NetworkReady, Reason: "NoCNI", Message: "no plugin is installed"})

	status, err := cristatus.Runtime(fake.Client()).Status(context.Background())
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(status.NetworkNotReady)
	// Output: NetworkReady=false reason:NoCNI message:no plugin is installed
}
