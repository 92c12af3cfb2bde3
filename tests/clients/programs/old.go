// A Go SDK v1 from before token files. See ../matrix.py.
package main

import (
	"bufio"
	"fmt"
	"os"
	"strings"

	"github.com/aws/aws-sdk-go/aws"
	"github.com/aws/aws-sdk-go/aws/session"
	"github.com/aws/aws-sdk-go/service/sts"
)

func main() {
	config := aws.NewConfig().WithEndpoint(os.Getenv("AWS_ENDPOINT_URL"))
	client := sts.New(session.Must(session.NewSession(config)))
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		if identity, err := client.GetCallerIdentity(nil); err != nil {
			fmt.Println("error:", strings.ReplaceAll(err.Error(), "\n", " "))
		} else {
			fmt.Println(*identity.Arn)
		}
	}
}
