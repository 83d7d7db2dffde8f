package stats_test

import (
	"fmt"
	"log"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/node/stats"
	"github.com/nodekit/nodekit/pod/store"
)

func Example() {
	runtime := critest.Start(critest.Options{})
	defer runtime.Close()
	provider, err := stats.New("node-1", store.New(), runtime.Client(), stats.Options{
		CgroupMount: "testdata/cgroup",
		CgroupOfPod: func(pod *v1.Pod) string { return "/kubepods/pod" + string(pod.UID) },
	})
	if err != nil {
		log.Fatal(err)
	}

	usage, err := provider.PodUsage(&v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "1234"}})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("CPU time:", time.Duration(*usage.CPU.UsageCoreNanoSeconds))
	fmt.Println("working set:", *usage.Memory.WorkingSetBytes>>20, "MiB")
	fmt.Println("left below the limit:", *usage.Memory.AvailableBytes>>20, "MiB")
	// Output:
	// CPU time: 2.5s
	// working set: 30 MiB
	// left below the limit: 34 MiB
}
