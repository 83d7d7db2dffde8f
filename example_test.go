package nodekit_test

import (
	"context"
	"fmt"
	"log"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit"
)

// teams refuses a pod that names no team, and marks the containers of any other with it.
type teams struct{ label string }

// A method with a mistyped name would never be called, so have the compiler check.
var (
	_ nodekit.Hook                = teams{}
	_ nodekit.Admitter            = teams{}
	_ nodekit.ContainerConfigurer = teams{}
)

func (teams) HookName() string { return "teams" }

func (h teams) AdmitPod(_ context.Context, args nodekit.AdmitArgs) error {
	if args.Pod.Labels[h.label] == "" {
		return &nodekit.RefusalError{Reason: "Unowned", Message: "metadata.labels has no " + h.label}
	}
	return nil
}

func (h teams) ConfigureContainer(_ context.Context, args nodekit.ContainerArgs) error {
	args.Options.Annotations[h.label] = args.Pod.Labels[h.label]
	return nil
}

// An agent lists its hooks in the Options of package pod/lifecycle, which calls them.
// A test can call them itself, since their arguments are plain values.
func ExampleHook() {
	ctx, hook := context.Background(), teams{label: "example.com/team"}

	fmt.Println(hook.AdmitPod(ctx, nodekit.AdmitArgs{Pod: &v1.Pod{}}))

	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"example.com/team": "net"}}}
	options := &nodekit.ContainerOptions{Annotations: map[string]string{}}
	if err := hook.ConfigureContainer(ctx, nodekit.ContainerArgs{Pod: pod, Options: options}); err != nil {
		log.Fatal(err)
	}
	fmt.Println(options.Annotations)

	// Output:
	// metadata.labels has no example.com/team
	// map[example.com/team:net]
}
