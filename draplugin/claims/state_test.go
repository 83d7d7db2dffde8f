package claims

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"hash/crc32"
	"os"
	"path/filepath"
	"testing"

	"k8s.io/apimachinery/pkg/types"
	drav1 "k8s.io/kubelet/pkg/apis/dra/v1"

	"github.com/nodekit/nodekit/internal/statefile"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// sample was written by kubelet 1.34.3.
func sample(t testing.TB) []byte {
	content, err := os.ReadFile("testdata/dra_manager_state")
	if err != nil {
		t.Fatal(err)
	}
	return content
}

func sealed(data string) []byte {
	content, _ := json.Marshal(stateEnvelope{data, crc32.ChecksumIEEE([]byte(data))})
	return content
}

func TestKubeletsFileIsReadAndWrittenAlike(t *testing.T) {
	records, err := decodeState(sample(t))
	check.Must(t, err)
	content, err := encodeState(records)
	check.Must(t, err)
	equal(t, "the file", string(content), string(sample(t)))

	r := newRig(t)
	check.Must(t, os.WriteFile(r.file.path, sample(t), 0o600))
	r.restart()
	equal(t, "pods", len(r.leftovers()), 2)
	for _, uid := range r.leftovers() {
		check.Must(t, r.release(uid))
	}
	r.expectCalls("switch.test unprepare "+string(min(records[0].ClaimUID, records[1].ClaimUID)), "switch.test unprepare "+string(max(records[0].ClaimUID, records[1].ClaimUID)))
	r.expectNothingLeft()
}

func TestCrashWithinACallLeaksNothing(t *testing.T) {
	for _, call := range []string{"gpu prepare x", "gpu unprepare x"} {
		r := newRig(t)
		r.claim("x", "gpu:g0:a")
		var onDisk []byte
		r.during = func(_ context.Context, now string) (err error) {
			if now == call {
				onDisk, err = os.ReadFile(r.file.path)
			}
			return err
		}
		check.Must(t, r.preparePod(r.newPod("pod", "x")))
		check.Must(t, r.release("pod"))
		r.expectCalls("gpu prepare x", "gpu unprepare x")

		check.Must(t, os.WriteFile(r.file.path, onDisk, 0o600))
		r.restart()
		equal(t, "leftovers", r.leftovers(), []types.UID{"pod"})
		check.Must(t, r.release("pod"))
		r.expectCalls("gpu unprepare x")
		r.expectNothingLeft()
	}
}

func TestOnlyARunningSandboxProvesAClaimPrepared(t *testing.T) {
	r := newRig(t)
	r.claim("x", "gpu:g0:a")
	pod := r.newPod("pod", "x")
	check.Must(t, r.preparePod(pod))
	r.expectCalls("gpu prepare x")

	r.running["pod"], r.absent["gpu"] = true, true
	r.restart(pod)
	r.get = nil
	check.Must(t, r.preparePod(pod))
	r.expectCalls()
	r.expectDevices(pod, "cdi=g0")

	r.running["pod"], r.absent["gpu"] = false, false
	r.restart(pod)
	r.tamper = func(reply map[string]*drav1.NodePrepareResourceResponse) {
		reply["x"].Devices[0].CdiDeviceIds = []string{"cdi=after-reboot"}
	}
	check.Must(t, r.preparePod(pod))
	r.expectCalls("gpu prepare x")
	r.expectDevices(pod, "cdi=after-reboot")
}

func TestClaimForWhichTheDriverNamesNoDeviceIsAdopted(t *testing.T) {
	r := newRig(t)
	r.claim("x", "nic:n0:a")
	pod := r.newPod("pod", "x")
	r.tamper = func(reply map[string]*drav1.NodePrepareResourceResponse) { reply["x"].Devices = nil }
	check.Must(t, r.preparePod(pod))
	r.running["pod"], r.absent["nic"] = true, true
	r.restart(pod)
	check.Must(t, r.preparePod(pod))
	r.expectCalls("nic prepare x")
}

func TestClaimAllocatedAnewWhileTheAgentWasDown(t *testing.T) {
	r := newRig(t)
	r.claim("x", "gpu:g0:a")
	check.Must(t, r.preparePod(r.newPod("old", "x")))
	r.restart()
	check.Must(t, r.preparePod(r.newPod("sharer", "x")))
	r.expectCalls("gpu prepare x", "gpu prepare x")

	// A driver that was not told to unprepare would answer with the old device.
	r.restart()
	r.claim("x", "gpu:g1:a")
	pod := r.newPod("new", "x")
	fails(t, r.preparePod(pod), "is not yet unprepared")
	check.Must(t, errors.Join(r.release("old"), r.release("sharer")))
	r.expectWoken("new")
	r.expectCalls("gpu unprepare x")
	check.Must(t, r.preparePod(pod))
	r.expectDevices(pod, "cdi=g1")
}

func TestDamagedFileIsSetAsideAndRebuilt(t *testing.T) {
	good := sample(t)
	for _, content := range [][]byte{
		nil, good[:len(good)/2], bytes.Replace(good, []byte("gadget"), []byte("gidget"), 1), []byte("{}"),
		sealed(`{"kind":"DRACheckpoint","apiVersion":"` + stateVersion + `","ClaimInfoStateList":[{}]}`),
	} {
		r := newRig(t)
		r.claim("x", "gpu:g0:a")
		pod := r.newPod("pod", "x")
		r.running["pod"] = true
		check.Must(t, os.WriteFile(r.file.path, content, 0o600))
		r.restart(pod)
		_, err := os.Stat(r.file.path) // New leaves it.
		check.Must(t, err)
		r.leftovers()
		aside, err := os.ReadFile(filepath.Join(r.root, "dra_manager_state.damaged"))
		check.Must(t, err)
		equal(t, "the file set aside", aside, content)

		// A first attempt that fails leaves a record without devices, which must not be adopted.
		r.during = func(context.Context, string) error { return errors.New("busy") }
		fails(t, r.preparePod(pod), "busy")
		r.during = nil
		check.Must(t, r.preparePod(pod))
		r.restart(pod)
		check.Must(t, r.preparePod(pod))
		r.expectDevices(pod, "cdi=g0")
	}
}

func TestPodThatEndsBeforeItsRecordIsRebuiltLeaksNoClaim(t *testing.T) {
	r := newRig(t)
	r.claim("x", "gpu:g0:a")
	pod := r.newPod("pod", "x")
	check.Must(t, r.preparePod(pod))
	check.Must(t, os.Truncate(r.file.path, 5))
	r.restart(pod)
	check.Must(t, r.release(pod.UID))
	r.expectNothingLeft()
}

func TestPodThatVanishesWithItsRecordLeaksNoClaim(t *testing.T) {
	for _, damage := range []func(string) error{os.Remove, func(path string) error { return os.Truncate(path, 5) }} {
		r := newRig(t)
		r.claim("x", "gpu:g0:a")
		check.Must(t, r.preparePod(r.newPod("pod", "x")))
		check.Must(t, damage(r.file.path))
		r.restart()
		equal(t, "leftovers", len(r.leftovers()), 1)
		check.Must(t, r.release("pod"))
		r.expectNothingLeft()
	}
}

func TestFileOfALaterReleaseIsLeftAlone(t *testing.T) {
	r, content := newRig(t), sealed(`{"kind":"DRACheckpoint","apiVersion":"`+stateGroup+`v2","ClaimInfoStateList":7}`)
	check.Must(t, os.WriteFile(r.file.path, content, 0o600))
	if _, err := New(r.root, nil, r, Options{}); !errors.Is(err, statefile.ErrNewer) {
		t.Errorf("got %v", err)
	}
	after, err := os.ReadFile(r.file.path)
	check.Must(t, err)
	equal(t, "the file", after, content)
}

func FuzzDecodeState(f *testing.F) {
	var envelope stateEnvelope
	if err := json.Unmarshal(sample(f), &envelope); err != nil {
		f.Fatal(err)
	}
	f.Add(envelope.Data)
	f.Add("null")
	f.Fuzz(func(t *testing.T, data string) {
		records, err := decodeState(sealed(data))
		if err != nil {
			return
		}
		content, err := encodeState(records)
		check.Must(t, err)
		again, err := decodeState(content)
		check.Must(t, err)
		equal(t, "records", again, records)
	})
}
