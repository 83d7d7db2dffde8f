//go:build e2e

package chaos

import (
	"context"
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/test/binddriver"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// disks are claims that stateful pods share, and that stay attached throughout.
var disks = []string{"disk-a", "disk-b"}

// storage is a CSI driver that can hang, fail, or lose its answers.
type storage struct {
	*binddriver.Driver
	hung, flaky atomic.Bool
}

func uniqueName(disk string) string { return "kubernetes.io/csi/" + driverName + "^" + disk }

func (w *world) startStorage() {
	w.storage = &storage{}
	w.startDriver(binddriver.Options{Name: driverName})
	client := w.node.Cluster.Client
	var attached []string
	for _, disk := range disks {
		testbed.WriteFile(w, filepath.Join(w.storage.VolumeDir(disk), "mark"), "")
		pv := binddriver.Claim(w, w.node.Cluster, driverName, disk)
		attachment := testbed.Create(w, client.StorageV1().VolumeAttachments(), &storagev1.VolumeAttachment{
			ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprintf("csi-%x", sha256.Sum256([]byte(disk+driverName+w.node.Name)))},
			Spec:       storagev1.VolumeAttachmentSpec{Attacher: driverName, NodeName: w.node.Name, Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &pv.Name}},
		})
		attachment.Status.Attached = true
		_, err := client.StorageV1().VolumeAttachments().UpdateStatus(w.Context(), attachment, metav1.UpdateOptions{})
		check.Must(w.T, err)
		attached = append(attached, fmt.Sprintf(`{"name": %q, "devicePath": ""}`, uniqueName(disk)))
	}
	patch := fmt.Appendf(nil, `{"status": {"volumesAttached": [%s]}}`, strings.Join(attached, ","))
	_, err := client.CoreV1().Nodes().Patch(w.Context(), w.node.Name, types.MergePatchType, patch, metav1.PatchOptions{}, "status")
	check.Must(w.T, err)
}

func (w *world) startDriver(options binddriver.Options) {
	s := w.storage
	s.Driver = binddriver.Start(w, w.node, options)
	s.Intercept(func(ctx context.Context, _ string, request proto.Message, proceed func() error) error {
		call, forVolume := request.(interface{ GetVolumeId() string })
		if !forVolume {
			return proceed()
		}
		for s.hung.Load() && ctx.Err() == nil {
			time.Sleep(10 * time.Millisecond)
		}
		w.checkInUse(ctx, call.GetVolumeId())
		switch {
		case !s.flaky.Load():
			return proceed()
		case rand.N(2) == 0:
			return status.Error(codes.Internal, "nothing was done")
		default:
			_ = proceed()
			return status.Error(codes.DeadlineExceeded, "the answer is lost")
		}
	})
}

// checkInUse fails the test if a volume is staged and could be detached.
func (w *world) checkInUse(ctx context.Context, disk string) {
	staging := filepath.Join(w.node.RootDir, "plugins/kubernetes.io/csi", driverName, fmt.Sprintf("%x", sha256.Sum256([]byte(disk))), "globalmount/mark")
	if _, err := os.Stat(staging); err != nil {
		return
	}
	node, err := w.node.Cluster.Client.CoreV1().Nodes().Get(ctx, w.node.Name, metav1.GetOptions{})
	if err == nil && !slices.Contains(node.Status.VolumesInUse, v1.UniqueVolumeName(uniqueName(disk))) && ctx.Err() == nil {
		w.Errorf("%s is staged, and not in volumesInUse", disk)
	}
}

// useDisk gives a pod a volume. A container that starts without it leaves a mark that no test expects.
func (w *world) useDisk(pod *v1.Pod) {
	disk := disks[w.dice.IntN(len(disks))]
	script := &binddriver.Mount(pod, disk).Spec.Containers[0].Command[2]
	*script = fmt.Sprintf("test -e /%s/mark || echo >>/journal/without.volume; %s", disk, *script)
}

func (w *world) leftoverVolumes() []string {
	if w.runs("without", "volume") > 0 {
		w.Fatal("a container has started without its volume")
	}
	left, _ := filepath.Glob(filepath.Join(w.node.RootDir, "plugins/kubernetes.io/csi/*/*"))
	for _, name := range w.node.Object(w).Status.VolumesInUse {
		left = append(left, string(name))
	}
	return left
}
