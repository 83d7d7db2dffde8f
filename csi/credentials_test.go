package csi

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"
)

type fakeTokens struct{}

func (fakeTokens) Issue(_ context.Context, pod *v1.Pod, r *v1.ServiceAccountTokenProjection) (authenticationv1.TokenRequestStatus, error) {
	return authenticationv1.TokenRequestStatus{Token: "hush-" + pod.Name + "-" + r.Audience}, nil
}

func (b *bed) newSecret(name, value string) *v1.SecretReference {
	b.put(&v1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: "keys", Name: name}, Data: map[string][]byte{name: []byte(value)}})
	return &v1.SecretReference{Namespace: "keys", Name: name}
}

func TestCredentialsReachOnlyTheDriver(t *testing.T) {
	forEach(t, map[string]bool{"tokens in the context": false, "tokens in secrets": true}, func(b *bed, inSecrets bool) {
		b.spec = storagev1.CSIDriverSpec{TokenRequests: []storagev1.TokenRequest{{Audience: "vault"}}, ServiceAccountTokenInSecrets: &inSecrets}
		b.options.Tokens = fakeTokens{}
		b.start()
		pv := b.newPV("disk", v1.ReadWriteOnce)
		pv.Spec.CSI.NodeStageSecretRef = b.newSecret("stage", "hush-1")
		pv.Spec.CSI.NodePublishSecretRef = b.newSecret("publish", "hush-2")
		for _, call := range []step{stage, publish} {
			b.driver.answer(call, codes.Unavailable)
			pass(aWhile)
			err := b.tryPublish(newPod("a"), pv)
			b.wantError(err, "[redacted]")
			if told := fmt.Sprint(err, b.files()); strings.Contains(told, "hush") {
				b.Errorf("a secret has leaked: %s", told)
			}
			b.driver.answer(call, codes.OK)
		}

		wantContext, wantSecrets := map[string]string{}, map[string]string{"publish": "hush-2"}
		carrier := wantContext
		if inSecrets {
			carrier = wantSecrets
		}
		carrier["csi.storage.k8s.io/serviceAccount.tokens"] = `{"vault":{"token":"hush-a-vault","expirationTimestamp":null}}`
		b.equal("stage's secrets", b.driver.lastStage().Secrets, map[string]string{"stage": "hush-1"})
		b.equal("publish's secrets", b.driver.lastPublish().Secrets, wantSecrets)
		b.equal("publish's context", b.driver.lastPublish().VolumeContext, wantContext)
	})
}

func TestNoCallIsMadeWithoutItsSecret(t *testing.T) {
	type row struct {
		answer *v1.Secret
		want   string
	}
	forEach(t, map[string]row{
		"missing": {nil, "not found"},
		"blank":   {&v1.Secret{}, "answer is blank"},
		"binary":  {&v1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "key"}, Data: map[string][]byte{"k": {0xff}}}, "is not UTF-8"},
	}, func(b *bed, c row) {
		b.client.PrependReactor("get", "secrets", func(clienttesting.Action) (bool, runtime.Object, error) { return c.answer != nil, c.answer, nil })
		b.start()
		pv := b.newPV("disk", v1.ReadWriteOnce)
		pv.Spec.CSI.NodeStageSecretRef = &v1.SecretReference{Namespace: "keys", Name: "key"}
		b.wantError(b.tryPublish(newPod("a"), pv), c.want)
		b.wantCalls()
	})
}
