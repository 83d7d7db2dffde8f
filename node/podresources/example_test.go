package podresources_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	api "k8s.io/kubelet/pkg/apis/podresources/v1"
	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/node/podresources"
	"github.com/nodekit/nodekit/pod/store"
)

// twoCPUs stands in for a *cpumanager.Manager.
type twoCPUs struct{}

func (twoCPUs) ExclusiveCPUs(*v1.Pod, *v1.Container) cpuset.CPUSet { return cpuset.New(2, 3) }
func (twoCPUs) AllocatableCPUs() cpuset.CPUSet                     { return cpuset.New(2, 3) }

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	dir, err := os.MkdirTemp("", "example")
	check(err)
	defer os.RemoveAll(dir)
	socket := filepath.Join(dir, "kubelet.sock")

	pods := store.New()
	pods.Put(nodekit.SourceAPI, &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{UID: "1", Namespace: "default", Name: "db"},
		Spec:       v1.PodSpec{Containers: []v1.Container{{Name: "postgres"}}},
	})
	server, err := podresources.New(socket, pods, podresources.Options{CPUs: twoCPUs{}})
	check(err)
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() { check(server.Run(ctx)) }()

	// The client's side is the same as with the kubelet.
	conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	check(err)
	defer conn.Close()
	list, err := api.NewPodResourcesListerClient(conn).List(ctx, &api.ListPodResourcesRequest{}, grpc.WaitForReady(true))
	check(err)
	for _, pod := range list.PodResources {
		fmt.Println(pod.Name, pod.Containers[0].Name, pod.Containers[0].CpuIds)
	}
	// Output: db postgres [2 3]
}
