package podwatch_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	podsapi "k8s.io/kubelet/pkg/apis/pods/v1alpha1"

	"github.com/nodekit/nodekit/podwatch"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// BenchmarkDelivery has 1,000 watchers follow 500 pods of about 3 KB, at 50 changes a second. An
// iteration is one change, and delivery is from SetStatus until a watcher has the event. The gRPC
// clients, each with a connection of its own, share the process with the server.
func BenchmarkDelivery(b *testing.B) {
	b.Run("in-process", func(b *testing.B) {
		benchmarkDelivery(b, func(ctx context.Context, pods *podwatch.Broadcaster, _ podsapi.PodsClient, received func()) {
			for range pods.Watch(ctx, nil) {
				received()
			}
		})
	})
	b.Run("grpc", func(b *testing.B) {
		benchmarkDelivery(b, func(ctx context.Context, _ *podwatch.Broadcaster, client podsapi.PodsClient, received func()) {
			stream, err := client.WatchPods(ctx, &podsapi.WatchPodsRequest{})
			for err == nil {
				if _, err = stream.Recv(); err == nil {
					received()
				}
			}
			if ctx.Err() == nil {
				panic(err)
			}
		})
	})
}

func benchmarkDelivery(b *testing.B, watch func(context.Context, *podwatch.Broadcaster, podsapi.PodsClient, func())) {
	const watchers, podCount, gap = 1000, 500, time.Second / 50
	socket := newSocket(b)
	pods, _ := start(b, podwatch.Options{Socket: socket})
	for i := range podCount {
		pod := newPod(types.UID(fmt.Sprint(i)), 1)
		pod.Spec.Containers = []v1.Container{{Name: "main", Args: []string{strings.Repeat("x", 3000)}}}
		check.Must(b, pods.Put(pod))
	}

	// Changes go round the pods and each lap waits for the last, so none merge: the nth event is the nth change.
	ctx, cancel := context.WithCancel(b.Context())
	arrivals := make([][]time.Time, watchers)
	var replayed, delivered, running sync.WaitGroup
	replayed.Add(watchers * (podCount + 1))
	for i := range watchers {
		client, replay := dial(b, socket), podCount+1
		running.Go(func() {
			watch(ctx, pods, client, func() {
				if replay--; replay >= 0 {
					replayed.Done()
					return
				}
				arrivals[i] = append(arrivals[i], time.Now())
				delivered.Done()
			})
		})
	}
	replayed.Wait()

	var sent []time.Time
	ticks := time.NewTicker(gap)
	defer ticks.Stop()
	for b.Loop() {
		if len(sent)%podCount == 0 {
			delivered.Wait()
		}
		<-ticks.C
		delivered.Add(watchers)
		sent = append(sent, time.Now())
		check.Must(b, pods.SetStatus(types.UID(fmt.Sprint((len(sent)-1)%podCount)), observed(int64(len(sent)))))
	}
	delivered.Wait()
	cancel()
	running.Wait()

	var delays []time.Duration
	for _, times := range arrivals {
		for n, at := range times {
			delays = append(delays, at.Sub(sent[n]))
		}
	}
	slices.Sort(delays)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(len(sent))/b.Elapsed().Seconds(), "changes/s")
	b.ReportMetric(delays[len(delays)/2].Seconds()*1000, "p50-ms")
	b.ReportMetric(delays[len(delays)*99/100].Seconds()*1000, "p99-ms")
}
