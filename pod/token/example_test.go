package token_test

import (
	"context"
	"fmt"
	"log"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/nodekit/nodekit/pod/token"
)

func Example() {
	client := fake.NewClientset()
	client.PrependReactor("create", "serviceaccounts/token", func(action clienttesting.Action) (bool, runtime.Object, error) {
		request := action.(clienttesting.CreateAction).GetObject().(*authenticationv1.TokenRequest)
		request.Status.Token = fmt.Sprintf("a token of pod %s for %v", request.Spec.BoundObjectRef.Name, request.Spec.Audiences)
		return true, request, nil
	})

	tokens, err := token.New(client.CoreV1(), token.Options{})
	if err != nil {
		log.Fatal(err)
	}
	tokens.OnChange(func(pod types.UID) { fmt.Println("time to deliver the tokens of", pod, "again") })
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() { _ = tokens.Run(ctx) }()

	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web", UID: "1"}, Spec: v1.PodSpec{ServiceAccountName: "default"}}
	defer tokens.Forget(pod.UID)
	value, err := tokens.Token(ctx, pod, &v1.ServiceAccountTokenProjection{Audience: "vault"})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(value)
	// Output: a token of pod web for [vault]
}
