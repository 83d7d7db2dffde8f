package events_test

import (
	"context"
	"fmt"
	"log"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/node/events"
)

// Without Options.API, events go only to the context's logger.
func Example() {
	recorder, err := events.New("node-1", events.Options{})
	if err != nil {
		log.Fatal(err)
	}
	recorder.Event(&v1.ObjectReference{Kind: "Node", Name: "node-1"}, v1.EventTypeWarning, "FanFailed", "Fan 2 has stopped")

	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	logger := funcr.New(func(_, line string) { fmt.Println(line); stop() }, funcr.Options{})
	if err := recorder.Run(logr.NewContext(ctx, logger)); err != nil {
		log.Fatal(err)
	}
	// Output: "level"=0 "msg"="Event" "kind"="Node" "object"="node-1" "fieldPath"="" "type"="Warning" "reason"="FanFailed" "message"="Fan 2 has stopped"
}
