package testbed

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/kubernetes/scheme"
)

// UpdateInEtcd is [Pod.Update] for a change of the spec that only a later API server would
// accept. It goes around validation, and raises the generation.
func (p *Pod) UpdateInEtcd(t TB, edit func(*v1.Pod)) {
	t.Helper()
	key := []byte("/registry/pods/" + p.Namespace + "/" + p.Name)
	codec := protobuf.NewSerializer(scheme.Scheme, scheme.Scheme)
	Eventually(t, "etcd to take the change of "+p.String(), func(ctx context.Context) error {
		var stored struct {
			KVs [1]struct {
				Value    []byte
				Revision string `json:"mod_revision"`
			}
		}
		if err := p.cluster.callEtcd(ctx, "range", object{"key": key}, &stored); err != nil {
			return err
		}
		var pod v1.Pod
		if err := runtime.DecodeInto(codec, stored.KVs[0].Value, &pod); err != nil {
			return err
		}
		edit(&pod)
		pod.Generation++
		pod.APIVersion, pod.Kind = "v1", "Pod"
		value, err := runtime.Encode(codec, &pod)
		if err != nil {
			return err
		}

		var result struct{ Succeeded bool }
		err = p.cluster.callEtcd(ctx, "txn", object{
			"compare": []object{{"key": key, "target": "MOD", "mod_revision": stored.KVs[0].Revision}},
			"success": []object{{"request_put": object{"key": key, "value": value}}},
		}, &result)
		if err == nil && !result.Succeeded {
			return errors.New("the pod has changed meanwhile")
		}
		return err
	})
}

// object is one of JSON.
type object = map[string]any

// callEtcd uses the JSON gateway of etcd's key-value service.
func (c *Cluster) callEtcd(ctx context.Context, method string, request object, response any) error {
	body, err := json.Marshal(request)
	if err != nil {
		return err
	}
	call, err := http.NewRequestWithContext(ctx, http.MethodPost, c.etcdURL+"/v3/kv/"+method, bytes.NewReader(body))
	if err != nil {
		return err
	}
	answer, err := http.DefaultClient.Do(call)
	if err != nil {
		return err
	}
	defer answer.Body.Close()
	if answer.StatusCode != http.StatusOK {
		return fmt.Errorf("etcd answered %s", answer.Status)
	}
	return json.NewDecoder(answer.Body).Decode(response)
}
