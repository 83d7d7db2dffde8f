package userns_test

import (
	"context"
	"fmt"
	"log"
	"os"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/userns"
)

func Example() {
	root, err := os.MkdirTemp("", "node")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(root)
	ids, err := userns.New(userns.Options{RootDir: root})
	if err != nil {
		log.Fatal(err)
	}

	// Package lifecycle makes this call, as it does for every hook.
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "1"}, Spec: v1.PodSpec{HostUsers: new(false)}}
	var sandbox nodekit.SandboxOptions
	if err := ids.ConfigureSandbox(context.Background(), nodekit.SandboxArgs{Pod: pod, Options: &sandbox}); err != nil {
		log.Fatal(err)
	}
	users := sandbox.UserNamespace.UIDs[0]
	fmt.Println("users:", users.Length)
	fmt.Println("root is the host's:", users.HostID == 0)
	// Output:
	// users: 65536
	// root is the host's: false
}
